"""Reads problems from logs, scripts and lists."""
