"""One module for each command. They import their work when called, so that --help is quick."""
