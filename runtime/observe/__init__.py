"""What a cache tells others about its traffic."""
