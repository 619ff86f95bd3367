"""Fitting a transport and integrating with it: arguments in, and a result out."""
