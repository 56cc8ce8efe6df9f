"""Reads jaxprs. `program` flattens one and interprets it; the rest are tables of rules."""
