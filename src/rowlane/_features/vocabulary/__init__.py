"""Vocabularies: keys are counted, ranked, and then looked up."""
