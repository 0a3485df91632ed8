"""Labelled time series in the text formats of the UCR and UEA archives."""
