// What a test can ask of the stand-in. README.md in the folder above describes it as a whole.
#pragma once

extern "C" {

/// Makes the `nth` event of that kind from now fail, counted from 1; -1 fails all, and 0 none. The
/// kinds are "buffer", "library", "pipeline", "queue", "encoder", "residency set" and "execution".
void stand_in_fail(const char* kind, long nth);
/// The total so far of "barriers", "dispatches", "command buffers", "libraries" or "queues", or the
/// present "wired bytes" or "viewed bytes".
long stand_in_count(const char* what);
/// How many objects of each class the program holds, once all queues are idle. The text lasts until
/// the next call.
const char* stand_in_census();
/// The type codes of a selector, as ferrule's `Selector` spells them; null if no class has it.
const char* stand_in_types(const char* selector);
}
