"""Other tools' files, in and out: launch scripts and cluster dumps."""
