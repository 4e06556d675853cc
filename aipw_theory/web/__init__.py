"""The calculator as a local web page: a thin layer over the public functions."""
