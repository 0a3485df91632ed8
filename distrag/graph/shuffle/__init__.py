"""Operations in which each output partition needs data from every input partition."""
