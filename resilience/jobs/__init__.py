"""Jobs: functions that run durably, with no workflow class to write."""
