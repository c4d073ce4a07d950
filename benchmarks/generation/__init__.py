"""Engine beside llama.cpp and CTranslate2."""
