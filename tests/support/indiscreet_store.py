"""A backend from another package, whose client quotes its credentials when it cannot connect."""

from kvtier.backends.file.store import FileStore


class IndiscreetStore(FileStore):
    def __init__(self, options, context):
        raise ConnectionError(f"{options['url']} refused the key {options['secret_access_key']}")


def install(folder):
    """Makes it the backend `indiscreet`, for a process that has `folder` on its path."""
    package = folder / "indiscreet-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: indiscreet\n")
    (package / "entry_points.txt").write_text(f"[kvtier.backends]\nindiscreet = {__name__}:IndiscreetStore\n")
