# Temporal's dynamic configuration. Together these take an update that runs one activity from about 100 ms to about 30.
history.transferProcessorMaxPollRPS:
  - value: 1000
history.visibilityProcessorMaxPollRPS:
  - value: 1000
history.timerProcessorMaxPollRPS:
  - value: 1000
# Or no timer and no retry comes sooner than a second.
history.timerProcessorMaxTimeShift:
  - value: 50ms
matching.numTaskqueueReadPartitions:
  - value: 1
matching.numTaskqueueWritePartitions:
  - value: 1
# Lists, trees and every host's reconciler read visibility, of which a stock cluster allows 10 calls a second.
frontend.namespaceRPS.visibility:
  - value: 500
# Each host keeps ten polls open, and a stock frontend allows 1,200 in all.
frontend.namespaceCount:
  - value: 20000
