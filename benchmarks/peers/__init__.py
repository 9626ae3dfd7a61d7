"""The same jobs as a user of another library would write them, for fedwin to be timed against."""
