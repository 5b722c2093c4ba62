"""An adapter for each kind of array. Adapters name no op, and a framework is imported only once
the user has imported it."""
