"""The inputs of text models that have a head, with one file for each kind of head."""
