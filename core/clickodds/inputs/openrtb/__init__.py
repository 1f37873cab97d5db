"""Extraction of rows from OpenRTB bid requests, shared by training and serving."""
