# Adam with the schedule of Vaswani et al.
name: noam
