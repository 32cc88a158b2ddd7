"""LLVM IR of the native runner, which interprets a command table, and of the loop in which worker threads wait.

Each worker has a share of a launch's tasks, which are adjacent. So in each step of a loop, a core mostly reads the
weights that its cache already holds. The runner publishes a launch by storing each share's task count in a cache line
of its own, so no counter is contended while all workers have tasks. A worker steals once its own share is used up.

A thread that decrements a share's count from above zero owns a task, and only then reads the launch, so a worker that
slept through launches can do no harm. The launch ends when its tasks are done, not when all workers have answered.
"""

from gradkiln._system import ThreadCalls
from gradkiln.backends.cpu.commands import Command
from gradkiln.backends.cpu.render import ENTRY

# These are byte offsets in the pool's state, spaced so that no two fields share a cache line. PUBLISHED counts the
# launches, and FINISHED the current one's tasks. PATIENCE is the number of pauses after which a waiting thread sleeps.
PUBLISHED, FINISHED, LAUNCH, WORKERS, PATIENCE, SHARES, SHARE_BYTES = 0, 256, 512, 640, 704, 768, 128
# PUBLISHED and FINISHED are counters that threads can sleep on. These are the offsets of a counter's other fields.
SLEEPERS, MUTEX, CONDITION = 64, 128, 192

# A waiting thread spins, since the next launch is usually near. It yields in case cores are scarce, and finally sleeps.
_PAUSES_PER_YIELD, _PAUSES_BETWEEN_RUNS = 64, 8192
# Waking the workers takes longer the more there are, so within a run they spin for longer too.
_PAUSES_PER_WORKER = 4096

# Each architecture has declarations, a spin loop's pause, a read of the floating-point mode into %mode, a write of
# %mode, and the mode bits that flush denormals to zero.
_ARCHITECTURES = {
    "x86_64": (
        "declare void @llvm.x86.sse2.pause()\n"
        "declare void @llvm.x86.sse.stmxcsr(ptr)\ndeclare void @llvm.x86.sse.ldmxcsr(ptr)",
        "call void @llvm.x86.sse2.pause()",
        "%slot = alloca i64\nstore i64 0, ptr %slot\ncall void @llvm.x86.sse.stmxcsr(ptr %slot)\n"
        "%mode = load i64, ptr %slot",
        "%slot = alloca i64\nstore i64 %mode, ptr %slot\ncall void @llvm.x86.sse.ldmxcsr(ptr %slot)",
        0x8040,
    ),
    "aarch64": (
        "declare void @llvm.aarch64.isb(i32)\n"
        "declare i64 @llvm.aarch64.get.fpcr()\ndeclare void @llvm.aarch64.set.fpcr(i64)",
        "call void @llvm.aarch64.isb(i32 15)",
        "%mode = call i64 @llvm.aarch64.get.fpcr()",
        "call void @llvm.aarch64.set.fpcr(i64 %mode)",
        1 << 24,
    ),
}
_PORTABLE = ("", "", "%mode = add i64 0, 0", "", 0)


def _shared(architecture: str) -> str:
    declarations, pause, read_mode, write_mode, flush = _ARCHITECTURES.get(architecture, _PORTABLE)
    return f"""
{declarations}
{ThreadCalls.DECLARATIONS}

define internal void @set_float_mode(i64 %mode) noinline nounwind {{
  {write_mode}
  ret void
}}

define internal i64 @flush_denormals() noinline nounwind {{
  {read_mode}
  %flushing = or i64 %mode, {flush}
  call void @set_float_mode(i64 %flushing)
  ret i64 %mode
}}

; Waits until the counter has reached %target.
define internal void @await(ptr %state, ptr %counter, i64 %target) nounwind {{
entry:
  %patience_address = getelementptr i8, ptr %state, i64 {PATIENCE}
  %sleepers = getelementptr i8, ptr %counter, i64 {SLEEPERS}
  %mutex = getelementptr i8, ptr %counter, i64 {MUTEX}
  %condition = getelementptr i8, ptr %counter, i64 {CONDITION}
  br label %look
look:
  %pauses = phi i64 [0, %entry], [%paused, %wait], [%paused, %yield]
  %count = load atomic i64, ptr %counter acquire, align 8
  %open = icmp sge i64 %count, %target
  br i1 %open, label %done, label %wait
wait:
  {pause}
  %paused = add i64 %pauses, 1
  %since_yield = urem i64 %paused, {_PAUSES_PER_YIELD}
  %due = icmp eq i64 %since_yield, 0
  br i1 %due, label %yield, label %look
yield:
  {ThreadCalls.YIELD}
  %patience = load atomic i64, ptr %patience_address monotonic, align 8
  %spun_out = icmp uge i64 %paused, %patience
  br i1 %spun_out, label %add_sleeper, label %look
add_sleeper:
  {ThreadCalls.LOCK}
  atomicrmw add ptr %sleepers, i64 1 seq_cst
  br label %look_again
look_again:
  %later_count = load atomic i64, ptr %counter seq_cst, align 8
  %now_open = icmp sge i64 %later_count, %target
  br i1 %now_open, label %remove_sleeper, label %sleep
sleep:
  {ThreadCalls.WAIT}
  br label %look_again
remove_sleeper:
  atomicrmw sub ptr %sleepers, i64 1 seq_cst
  {ThreadCalls.UNLOCK}
  br label %done
done:
  ret void
}}

define internal void @wake(ptr %counter) nounwind {{
  %sleepers = getelementptr i8, ptr %counter, i64 {SLEEPERS}
  %asleep = load atomic i64, ptr %sleepers seq_cst, align 8
  %any = icmp sgt i64 %asleep, 0
  br i1 %any, label %call, label %done
call:
  %mutex = getelementptr i8, ptr %counter, i64 {MUTEX}
  %condition = getelementptr i8, ptr %counter, i64 {CONDITION}
  {ThreadCalls.LOCK}
  {ThreadCalls.UNLOCK}
  {ThreadCalls.BROADCAST}
  br label %done
done:
  ret void
}}

%command = type {{ i64, ptr, i64, ptr }}  ; kind, kernel, tasks, arguments
%launch = type {{ %command, ptr, i64 }}  ; command, scratch, scratch stride

define internal i64 @worker_count(ptr %state) nounwind {{
  %address = getelementptr i8, ptr %state, i64 {WORKERS}
  %workers = load i64, ptr %address
  ret i64 %workers
}}

; Returns the address of the count of a share's unclaimed tasks.
define internal ptr @share_of(ptr %state, i64 %owner) nounwind {{
  %offset = mul i64 %owner, {SHARE_BYTES}
  %shares = getelementptr i8, ptr %state, i64 {SHARES}
  %share = getelementptr i8, ptr %shares, i64 %offset
  ret ptr %share
}}

; Returns the task after the last of a share. It rounds up, so that the runner's own share is never empty.
define internal i64 @end_of_share(i64 %owner, i64 %workers, i64 %tasks) nounwind {{
  %shares = add i64 %owner, 1
  %scaled = mul i64 %shares, %tasks
  %almost_one = sub i64 %workers, 1
  %rounded = add i64 %scaled, %almost_one
  %end = udiv i64 %rounded, %workers
  ret i64 %end
}}

; Runs tasks of one share until it is used up, then reports how many it ran.
define internal void @drain(ptr %state, i64 %worker, i64 %owner, i64 %workers) nounwind {{
entry:
  %finished = getelementptr i8, ptr %state, i64 {FINISHED}
  %current = getelementptr i8, ptr %state, i64 {LAUNCH}
  %share = call ptr @share_of(ptr %state, i64 %owner)
  br label %look
look:  ; Unlike a decrement, a load leaves the line in the caches of the other threads that look.
  %ran = phi i64 [0, %entry], [%one_more, %run]
  %seen = load atomic i64, ptr %share monotonic, align 8
  %any = icmp sgt i64 %seen, 0
  br i1 %any, label %claim, label %report
claim:
  %left = atomicrmw sub ptr %share, i64 1 acquire
  %claimed = icmp sgt i64 %left, 0
  br i1 %claimed, label %run, label %report
run:
  %launch = load %launch, ptr %current
  %kernel = extractvalue %launch %launch, 0, 1
  %tasks = extractvalue %launch %launch, 0, 2
  %arguments = extractvalue %launch %launch, 0, 3
  %all_scratch = extractvalue %launch %launch, 1
  %stride = extractvalue %launch %launch, 2
  %end = call i64 @end_of_share(i64 %owner, i64 %workers, i64 %tasks)
  %task = sub i64 %end, %left
  %offset = mul i64 %stride, %worker
  %scratch = getelementptr i8, ptr %all_scratch, i64 %offset
  call void %kernel(ptr %arguments, i64 %task, ptr %scratch)
  %one_more = add i64 %ran, 1
  br label %look
report:
  %idle = icmp eq i64 %ran, 0
  br i1 %idle, label %done, label %add
add:
  atomicrmw add ptr %finished, i64 %ran seq_cst
  call void @wake(ptr %finished)
  br label %done
done:
  ret void
}}

; Drains each share of launch %number, starting with the worker's own. It stops early if another launch is published.
define internal void @work(ptr %state, i64 %worker, i64 %number) nounwind {{
entry:
  %published = getelementptr i8, ptr %state, i64 {PUBLISHED}
  %workers = call i64 @worker_count(ptr %state)
  br label %visit
visit:
  %owner = phi i64 [%worker, %entry], [%next_owner, %visit]
  call void @drain(ptr %state, i64 %worker, i64 %owner, i64 %workers)
  %neighbour = add i64 %owner, 1
  %wraps = icmp eq i64 %neighbour, %workers
  %next_owner = select i1 %wraps, i64 0, i64 %neighbour
  %unvisited = icmp ne i64 %next_owner, %worker
  %latest = load atomic i64, ptr %published monotonic, align 8
  %is_current = icmp eq i64 %latest, %number
  %goes_on = and i1 %unvisited, %is_current
  br i1 %goes_on, label %visit, label %done
done:
  ret void
}}
"""


def worker_source(architecture: str) -> str:
    """Return the source of `void (state, worker number)`, which never returns."""
    return f"""{_shared(architecture)}
define void {ENTRY}(ptr %state, i64 %worker) nounwind {{
  call i64 @flush_denormals()
  %published = getelementptr i8, ptr %state, i64 {PUBLISHED}
  br label %forever
forever:
  %number = load atomic i64, ptr %published acquire, align 8
  call void @work(ptr %state, i64 %worker, i64 %number)
  %following = add i64 %number, 1
  call void @await(ptr %state, ptr %published, i64 %following)
  br label %forever
}}
"""


def runner_source(architecture: str) -> str:
    """Return the source of `i64 (state, commands, count, scratch, stride)`, which is 0 if a guard stopped it."""
    return f"""{_shared(architecture)}
; Shares out a launch's tasks, takes part in them, and waits until all are done.
define internal void @run_together(ptr %state, %launch %launch) nounwind {{
entry:
  %published = getelementptr i8, ptr %state, i64 {PUBLISHED}
  %finished = getelementptr i8, ptr %state, i64 {FINISHED}
  %current = getelementptr i8, ptr %state, i64 {LAUNCH}
  %workers = call i64 @worker_count(ptr %state)
  %tasks = extractvalue %launch %launch, 0, 2
  store %launch %launch, ptr %current
  store atomic i64 0, ptr %finished monotonic, align 8
  fence release
  br label %share_out
share_out:
  %owner = phi i64 [0, %entry], [%next_owner, %share_out]
  %start = phi i64 [0, %entry], [%end, %share_out]
  %end = call i64 @end_of_share(i64 %owner, i64 %workers, i64 %tasks)
  %length = sub i64 %end, %start
  %share = call ptr @share_of(ptr %state, i64 %owner)
  store atomic i64 %length, ptr %share monotonic, align 8
  %next_owner = add i64 %owner, 1
  %more = icmp ult i64 %end, %tasks
  br i1 %more, label %share_out, label %publish
publish:
  %previous = atomicrmw add ptr %published, i64 1 seq_cst
  %number = add i64 %previous, 1
  call void @wake(ptr %published)
  call void @work(ptr %state, i64 0, i64 %number)
  call void @await(ptr %state, ptr %finished, i64 %tasks)
  ret void
}}

define i64 {ENTRY}(ptr %state, ptr %commands, i64 %count, ptr %scratch, i64 %stride) nounwind {{
entry:
  %callers_mode = call i64 @flush_denormals()
  %workers = call i64 @worker_count(ptr %state)
  %patience = mul i64 %workers, {_PAUSES_PER_WORKER}
  %patience_address = getelementptr i8, ptr %state, i64 {PATIENCE}
  store atomic i64 %patience, ptr %patience_address monotonic, align 8
  br label %next
next:
  %number = phi i64 [0, %entry], [%following, %guard], [%following, %alone], [%following, %together], [%target, %jump]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %decode, label %done
decode:
  %following = add i64 %number, 1
  %row = getelementptr %command, ptr %commands, i64 %number
  %command = load %command, ptr %row
  %kind = extractvalue %command %command, 0
  %kernel = extractvalue %command %command, 1
  %tasks = extractvalue %command %command, 2
  %arguments = extractvalue %command %command, 3
  switch i64 %kind, label %jump [i64 {Command.LAUNCH:d}, label %launch  i64 {Command.GUARD:d}, label %guard]
jump:
  %step_address = load ptr, ptr %arguments
  %second_argument = getelementptr ptr, ptr %arguments, i64 1
  %steps_address = load ptr, ptr %second_argument
  %steps = load i64, ptr %steps_address
  %entering = icmp eq i64 %kind, {Command.ENTER:d}
  %rising = icmp sgt i64 %tasks, 0
  %before_first = select i1 %rising, i64 -1, i64 %steps
  %last_step = load i64, ptr %step_address
  %before = select i1 %entering, i64 %before_first, i64 %last_step
  %step = add i64 %before, %tasks
  store i64 %step, ptr %step_address
  %takes_step = icmp ult i64 %step, %steps
  %goes_on = icmp eq i1 %takes_step, %entering
  %distance = ptrtoint ptr %kernel to i64
  %past_other = add i64 %following, %distance
  %target = select i1 %goes_on, i64 %following, i64 %past_other
  br label %next
guard:
  %word_address = load ptr, ptr %arguments
  %word = load i64, ptr %word_address
  %clear = icmp eq i64 %word, 0
  br i1 %clear, label %next, label %done
launch:
  %single = icmp eq i64 %tasks, 1
  br i1 %single, label %alone, label %together
alone:
  call void %kernel(ptr %arguments, i64 0, ptr %scratch)
  br label %next
together:
  %with_command = insertvalue %launch poison, %command %command, 0
  %with_scratch = insertvalue %launch %with_command, ptr %scratch, 1
  %whole = insertvalue %launch %with_scratch, i64 %stride, 2
  call void @run_together(ptr %state, %launch %whole)
  br label %next
done:
  %completed = phi i64 [1, %next], [0, %guard]
  store atomic i64 {_PAUSES_BETWEEN_RUNS}, ptr %patience_address monotonic, align 8
  call void @set_float_mode(i64 %callers_mode)
  ret i64 %completed
}}
"""
