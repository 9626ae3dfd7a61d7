# Every key at its default in data_schema.py: the synthetic hospitals, or whatever `data.path` holds.
{}
