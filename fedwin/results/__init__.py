"""What a run leaves behind: its folder, checkpoint, model bundle and report."""
