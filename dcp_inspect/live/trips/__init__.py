"""Round trips: a real save on one mesh, a real load on another, judged by the ranks' memory."""
