"""One module for each framework. Importing this package imports none of the frameworks."""
