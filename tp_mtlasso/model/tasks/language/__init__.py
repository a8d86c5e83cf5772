"""The tasks of models that read or write text: ranking, answering, transcribing and generating."""
