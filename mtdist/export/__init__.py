"""Trained models for other libraries: CTranslate2, Hugging Face and fairseq."""
