"""Fitting a transport and integrating with it: the ladder, the stop rule and the result."""
