"""Captures a model's graphs with Dynamo, and runs them."""
