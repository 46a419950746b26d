"""Time batches now and then, and judge what the loop waits for. Of `diagnostics`, fetching calls only this."""
