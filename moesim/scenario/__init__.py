"""The user's file: loading, checking, overriding, and launch arguments in and out."""
