"""What a study leaves behind: its folder, its runs' scores, and the tables made from them."""
