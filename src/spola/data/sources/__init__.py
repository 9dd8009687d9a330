"""From what the user typed to files and Hub data sets."""
