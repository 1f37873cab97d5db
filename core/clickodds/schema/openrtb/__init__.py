"""The configurable mapping from OpenRTB 2.5 and 2.6 bid requests to columns."""
