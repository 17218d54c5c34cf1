# A model-labelled rewording of each Meta-World task, for benchmarks/rewordings.py.
# These are for testing only: they were written before the matching was designed, and took no part in it.
button-press: could you press that button head-on
button-press-topdown: hit the button from the top
button-press-topdown-wall: the button is behind a wall, so reach over and press it from the top
button-press-wall: get round the barrier and press the button head-on
coffee-button: make me a coffee
dial-turn: give the knob a turn
door-close: can you close that door
door-lock: I want the door locked
door-open: open up the door for me
door-unlock: the door needs unlocking
drawer-close: shut that drawer again
drawer-open: I need the drawer opened
faucet-close: turn off the water
faucet-open: get the tap running
handle-press: press down on the handle facing you
handle-press-side: give the sideways handle a push down
handle-pull: pull up on the handle facing you
handle-pull-side: bring the sideways handle up
lever-pull: flip the lever upwards
peg-unplug-side: disconnect the plug
plate-slide: send the plate straight ahead into the goal
plate-slide-back: get the plate back out of the goal
plate-slide-back-side: pull the plate out of the goal from the side
plate-slide-side: nudge the plate in from the side so it ends up in the net
reach: go and touch the target
reach-wall: touch the target on the other side of the wall
window-close: it's cold, close the window
window-open: open the window to let some air in
basketball: shoot the basketball into the hoop
bin-picking: take the cube out of this bin and put it in that one
box-close: close up the box
coffee-pull: fetch my cup from the coffee machine
coffee-push: put my cup in the coffee machine
hammer: grab the hammer and knock in the nail
peg-insert-side: push the peg into the slot in the box
push-wall: push the puck to its goal without hitting the wall
soccer: knock the ball into the goal
sweep: clear the block off the table
sweep-into: push the block so that it drops into the hole
assembly: fit the ring onto the post
hand-insert: pick up the block and set it down in the hole
pick-out-of-hole: the puck fell in the hole, get it out
pick-place: pick the puck up and put it at the target
push: give the puck a push to the goal
push-back: pull the block back to its goal
disassemble: get the ring off that post
pick-place-wall: pick the puck up and put it at the target behind the wall
shelf-place: store the block up on the shelf
stick-pull: grab the stick and pull the jug closer with it
stick-push: grab the stick and push the jug away with it
