"""Finding what would spoil a study."""
