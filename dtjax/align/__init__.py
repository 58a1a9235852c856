"""Moving tokens between embedding spaces."""
