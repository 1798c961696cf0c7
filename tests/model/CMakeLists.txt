# Spin searches all states of each model. A model that passes proves little unless it can also fail,
# so each wait and each release is taken out in turn, and spin must then find the error.

function(add_model name model expected)
  list(TRANSFORM ARGN PREPEND -D)
  add_test(NAME model.${name}
           COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${CMAKE_CURRENT_SOURCE_DIR}/${model}.pml
                   ${expected} ${ARGN})
  set_tests_properties(model.${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
endfunction()

function(add_flaw flaw model expected)
  string(TOLOWER ${flaw} name)
  add_model(catches_${name} ${model} ${expected} FLAW=${flaw} ${ARGN})
endfunction()

set(rounds RANKS=2 LANES=1 CALLS=3 SLOTS=2 CHUNKS=5)
set(lanes RANKS=2 LANES=2 CALLS=2 SLOTS=1 CHUNKS=2)
add_model(three_rounds round sound FLAW=NONE ${rounds})
add_model(two_lanes round sound FLAW=NONE ${lanes})
add_model(three_ranks round sound FLAW=NONE RANKS=3 LANES=1 CALLS=1 SLOTS=1 CHUNKS=2)
add_model(doorbell doorbell sound FLAW=NONE)

foreach(flaw NO_DONE_WAIT NO_HEADER_WAIT NO_DISPATCH_READY_WAIT NO_COMBINE_READY_WAIT NO_BUFFER_WAIT
             RELAXED_DONE RELAXED_HEADER RELAXED_READY RELAXED_FREED TAG_WITHOUT_ROUND)
  add_flaw(${flaw} round race ${rounds})
endforeach()

# A writer that laps its reader also overwrites the `ready` that the reader is waiting for.
foreach(flaw NO_DISPATCH_FREED_WAIT NO_COMBINE_FREED_WAIT FAULT_SKIPS_DONE)
  add_flaw(${flaw} round deadlock ${rounds})
endforeach()

# A buffer's own rules show only with two unfinished calls and a third, so leave the others out.
set(buffers RANKS=2 LANES=2 CALLS=4 SLOTS=1 CHUNKS=1 ONLY_IN_PLACE)
add_model(buffers round sound FLAW=NONE ${buffers})
add_flaw(BUFFER_NOTED_AT_SEND round race ${buffers})

add_model(small_among_chunked round sound FLAW=NONE RANKS=2 LANES=1 CALLS=2 SLOTS=1 CHUNKS=2 ROW_FLAGS)
add_model(small_batches small_batch sound FLAW=NONE ROUNDS=3)
foreach(flaw NO_ROW_FLAG_WAIT RELAXED_ROW_FLAG ROW_FLAG_WITHOUT_ROUND ROWS_SKIP_DONE_WAIT
             DONE_FROM_FIRST_BLOCK RELAXED_BLOCK_COUNT OWN_ROW_FROM_OTHER_BLOCK)
  add_flaw(${flaw} small_batch race ROUNDS=3)
endforeach()

add_model(shrinking shrink sound FLAW=NONE)
foreach(flaw VOTE_IS_KEPT PLAIN_WITHDRAWAL NO_WAIT_FOR_LEAVERS)
  add_flaw(${flaw} shrink wrong)
endforeach()

foreach(flaw NO_SLEEPER_FENCE NO_RINGER_FENCE NO_SECOND_LOOK)
  add_flaw(${flaw} doorbell deadlock)
endforeach()

set(near FAR=0 SLOTS=3 CHUNKS=8)
set(far FAR=1 SLOTS=3 CHUNKS=6)
add_model(near_pipe pipe sound FLAW=NONE ${near})
add_model(far_pipe pipe sound FLAW=NONE ${far})
foreach(flaw NO_ROOM_WAIT NO_LABEL_WAIT RELAXED_LABEL RELAXED_SLOT)
  add_flaw(${flaw} pipe race ${near})
endforeach()
foreach(flaw HEAD_IS_ENOUGH NO_ACK_WAIT FREED_WHEN_SHIPPED)
  add_flaw(${flaw} pipe race ${far})
endforeach()

add_model(collectives collective sound FLAW=NONE RANKS=3 CALLS=2)
foreach(flaw NO_OPENING_WAIT NO_SYNC_WAIT NO_CLOSING_WAIT RELAXED_SYNC)
  add_flaw(${flaw} collective race RANKS=3 CALLS=2)
endforeach()

set(one_link HOMES=1 SLOTS=4 CHUNKS=7)
add_model(relay relay sound FLAW=NONE ${one_link})
add_model(relay_of_two_homes relay sound FLAW=NONE HOMES=2 SLOTS=2 CHUNKS=3)
foreach(flaw NO_CREDIT_WAIT NO_NEIGHBOUR_WAIT COMMIT_IS_ENOUGH CREDIT_WHEN_DELIVERED
             CREDIT_FOR_FIRST_CHUNK)
  add_flaw(${flaw} relay race ${one_link})
endforeach()
foreach(flaw EMPTIES_WAIT_FOR_ROWS CREDIT_BEYOND_THE_RING)
  add_flaw(${flaw} relay deadlock ${one_link})
endforeach()

add_model(asking asking sound FLAW=NONE RANKS=2 CALLS=4 PAUSES=0)
add_model(asking_a_rank_that_pauses asking sound FLAW=NONE RANKS=2 CALLS=3 PAUSES=1)
add_model(asking_a_relay asking sound FLAW=NONE RANKS=3 CALLS=3 PAUSES=0)
add_model(asking_an_island_that_pauses asking sound FLAW=NONE RANKS=3 CALLS=2 PAUSES=1)
foreach(flaw NEVER_WAITS KINDS_SHARE_MEMORY ONE_MAILBOX HEADER_IS_NOT_HELD)
  add_flaw(${flaw} asking race RANKS=2 CALLS=3 PAUSES=0)
endforeach()
add_flaw(HEADER_WAITS_ONLY_FOR_RELAY asking race RANKS=3 CALLS=2 PAUSES=0)
add_flaw(OVERTAKING_HEADER_IS_MISSED asking deadlock RANKS=2 CALLS=2 PAUSES=0)
add_flaw(ASKING_IS_IGNORED asking deadlock RANKS=2 CALLS=3 PAUSES=1)
add_flaw(ONLY_RELAY_ANSWERS asking deadlock RANKS=3 CALLS=2 PAUSES=1)
set_tests_properties(model.relay_of_two_homes model.asking_a_rank_that_pauses model.asking_a_relay
                     PROPERTIES LABELS full)
