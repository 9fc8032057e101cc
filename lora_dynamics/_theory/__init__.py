"""The ODEs of the order parameters, their integration and its derivatives."""
