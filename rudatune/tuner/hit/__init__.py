"""The hit path: the tables through which a call finds its candidate with no request made."""
