"""What work has done outside its process, which no snapshot can undo.

tracker      follows the fetching threads at next to no cost, and asks `ladder` what follows
calls        the calls that tell it of files, programs and connections
files        the files that a sample opens for writing, and the kernel's counters for the rest
second_try   watches a second try closely: what it looks at, and what it sends
leftovers    whether that try has used a file that the first one left
abandoned    what was left unfinished at a shutdown, for later iterators to check
opened       the files that a sample has read, to name it by
channels     queues and pipes that the dataset held when fetching began
connections  sockets and helper programs that still owe an answer
"""
