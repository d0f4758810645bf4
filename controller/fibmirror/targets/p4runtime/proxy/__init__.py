"""Serves P4Runtime to a user's own controller, and passes its requests on to the switch.

PI, the server of BMv2 and of the SDE, ignores roles: only the highest election id may write, and
only it gets the stream's messages. So a user's client cannot stand beside fibmirror on the switch.
"""
