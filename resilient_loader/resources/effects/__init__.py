"""Recover on evidence: see what unfinished work has touched, and decide from that whether it may be done again.

safety        the decision, which every retry, skip, kill and restart asks
tracker       gathers the evidence in the process that fetches
files         files that the work was writing
unseen_writes files that C code was writing, as the frames of an error show
channels      queues and pipes that the dataset held when fetching began
abandoned     what was left unfinished at a shutdown, for later iterators to check
requests      HTTP requests: which may be made again, and which the loader has ended
connections   sockets and helper programs that still owe an answer
"""
