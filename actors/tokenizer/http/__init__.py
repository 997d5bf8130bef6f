"""The routes, and what each request passes on its way to them."""
