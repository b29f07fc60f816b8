; The thread pool behind lw_parallel_for.
;
; A loop is cut into units, and each thread gets a queue of neighbouring units, so that a repeated call finds its data
; in the same core's cache. A thread takes from the front of its own queue, then from the back of the others. The
; caller works too and waits only for units that were taken, so a worker that is asleep, slow or lost in a fork never
; holds it up. A thread reads the job only while it holds units that it has not yet counted as done: until then the
; caller cannot return. While the pool is busy, a nested loop or another caller runs on its own thread.
;
; Linux often wakes a worker on the caller's own core, above all in a virtual machine, and leaves the two to take turns
; there for tens of milliseconds. So a worker steps off that core, and bars it while it sleeps. No thread stays pinned.

%pool.job = type { i64, ptr, ptr, i64, i64, i32 } ; epoch, task, closure, iterations a unit, units with one more, result

@pool.job = internal global { %pool.job, [80 x i8] } zeroinitializer, align 128
@pool.unfinished = internal global [16 x i64] zeroinitializer, align 128
@pool.busy = internal global [16 x i64] zeroinitializer, align 128
@pool.queues = internal global [256 x [16 x i64]] zeroinitializer, align 128 ; next unit | end << 32
@pool.threads = internal global i64 0, align 128                             ; 0 until the pool starts
@pool.has_sleepers = internal global i64 0
@pool.has_room = internal global i1 false                                    ; whether each thread can have a core
@pool.caller_core = internal global i32 -1
@pool.mutex = internal global [16 x i64] zeroinitializer, align 16
@pool.condition = internal global [16 x i64] zeroinitializer, align 16
@pool.variable = private constant [23 x i8] c"LOOPWRIGHT_NUM_THREADS\00"
@pool.openmp_variable = private constant [16 x i8] c"OMP_NUM_THREADS\00"

define weak i32 @lw_parallel_for(ptr %task, ptr %closure, i64 %extent) nounwind {
  %is_empty = icmp slt i64 %extent, 1
  br i1 %is_empty, label %empty, label %some
empty:
  ret i32 0
some:
  %is_single = icmp eq i64 %extent, 1
  br i1 %is_single, label %serial, label %peek
peek:
  %busy = load atomic i64, ptr @pool.busy monotonic, align 8
  %is_busy = icmp ne i64 %busy, 0
  br i1 %is_busy, label %serial, label %claim
claim:
  %exchange = cmpxchg ptr @pool.busy, i64 0, i64 1 acquire monotonic
  %is_ours = extractvalue { i64, i1 } %exchange, 1
  br i1 %is_ours, label %owned, label %serial
owned:
  %threads = call i64 @pool.started_threads()
  %is_alone = icmp eq i64 %threads, 1
  br i1 %is_alone, label %alone, label %shared
alone:
  store atomic i64 0, ptr @pool.busy release, align 8
  br label %serial
serial:
  %serial_result = tail call i32 %task(ptr %closure, i64 0, i64 %extent)
  ret i32 %serial_result
shared:
  call void @pool.publish(ptr %task, ptr %closure, i64 %extent, i64 %threads)
  call void @pool.drain(i64 0)
  call void @pool.await_units()
  %result = load atomic i32, ptr getelementptr (%pool.job, ptr @pool.job, i32 0, i32 5) monotonic, align 4
  store atomic i64 0, ptr @pool.busy release, align 8
  ret i32 %result
}

; The child of a fork has no workers, and may have inherited the pool in mid-job, and the heap in mid-change.
define internal void @pool.after_fork() nounwind {
  call void @heap.recover()
  store i64 0, ptr @pool.threads
  store i64 0, ptr @pool.busy
  store i64 0, ptr @pool.has_sleepers
  store i32 -1, ptr @pool.caller_core
  call void @llvm.memset.p0.i64(ptr @pool.queues, i8 0, i64 32768, i1 false)
  ret void
}

define internal void @pool.publish(ptr %task, ptr %closure, i64 %extent, i64 %threads) alwaysinline nounwind {
entry:
  %most = mul i64 %threads, 32
  %units = call i64 @llvm.umin.i64(i64 %extent, i64 %most)
  %length = udiv i64 %extent, %units
  %longer = urem i64 %extent, %units
  store ptr %task, ptr getelementptr (%pool.job, ptr @pool.job, i32 0, i32 1)
  store ptr %closure, ptr getelementptr (%pool.job, ptr @pool.job, i32 0, i32 2)
  store i64 %length, ptr getelementptr (%pool.job, ptr @pool.job, i32 0, i32 3)
  store i64 %longer, ptr getelementptr (%pool.job, ptr @pool.job, i32 0, i32 4)
  store atomic i32 0, ptr getelementptr (%pool.job, ptr @pool.job, i32 0, i32 5) monotonic, align 4
  store atomic i64 %units, ptr @pool.unfinished monotonic, align 8
  call void @pool.note_caller_core()
  %round_up = sub i64 %threads, 1
  br label %fill
fill:
  %thread = phi i64 [ 0, %entry ], [ %next_thread, %fill ]
  %first = phi i64 [ 0, %entry ], [ %end, %fill ]
  %next_thread = add i64 %thread, 1
  %scaled = mul i64 %next_thread, %units
  %rounded = add i64 %scaled, %round_up
  %end = udiv i64 %rounded, %threads
  %high = shl i64 %end, 32
  %word = or i64 %high, %first
  %queue = getelementptr [16 x i64], ptr @pool.queues, i64 %thread
  store atomic i64 %word, ptr %queue release, align 8
  %is_filled = icmp eq i64 %next_thread, %threads
  br i1 %is_filled, label %announce, label %fill
announce:
  %epoch = atomicrmw add ptr @pool.job, i64 1 seq_cst
  %sleepers = load atomic i64, ptr @pool.has_sleepers seq_cst, align 8
  %must_wake = icmp ne i64 %sleepers, 0
  br i1 %must_wake, label %wake, label %done
wake:
  call i32 @pthread_mutex_lock(ptr @pool.mutex)
  store atomic i64 0, ptr @pool.has_sleepers monotonic, align 8
  call i32 @pthread_mutex_unlock(ptr @pool.mutex)
  call i32 @pthread_cond_broadcast(ptr @pool.condition)
  br label %done
done:
  ret void
}

define internal void @pool.note_caller_core() alwaysinline nounwind {
  %core = call i32 @system.current_core()
  %noted = load atomic i32, ptr @pool.caller_core monotonic, align 4
  %has_moved = icmp ne i32 %core, %noted
  %has_room = load i1, ptr @pool.has_room
  %matters = and i1 %has_moved, %has_room
  br i1 %matters, label %note, label %done
note:
  store atomic i32 %core, ptr @pool.caller_core monotonic, align 4
  br label %done
done:
  ret void
}

; Run units until every queue is empty, taking a quarter of what a queue has left at a time.
define internal void @pool.drain(i64 %self) nounwind {
entry:
  %threads = load atomic i64, ptr @pool.threads monotonic, align 8
  br label %look
look:
  %owner = phi i64 [ %self, %entry ], [ %owner, %take ], [ %owner, %run ], [ %next_owner, %move_on ]
  %finished = phi i64 [ 0, %entry ], [ %finished, %take ], [ %more_finished, %run ], [ %finished, %move_on ]
  %queue = getelementptr [16 x i64], ptr @pool.queues, i64 %owner
  %word = load atomic i64, ptr %queue monotonic, align 8
  %front = and i64 %word, 4294967295
  %back = lshr i64 %word, 32
  %left = sub i64 %back, %front
  %is_empty = icmp eq i64 %left, 0
  br i1 %is_empty, label %move_on, label %take
take:
  %rounded = add i64 %left, 3
  %count = lshr i64 %rounded, 2
  %is_own = icmp eq i64 %owner, %self
  %less_front = add i64 %word, %count
  %count_high = shl i64 %count, 32
  %less_back = sub i64 %word, %count_high
  %new_word = select i1 %is_own, i64 %less_front, i64 %less_back
  %exchange = cmpxchg ptr %queue, i64 %word, i64 %new_word acq_rel monotonic
  %is_taken = extractvalue { i64, i1 } %exchange, 1
  br i1 %is_taken, label %run, label %look
run:
  %from_back = sub i64 %back, %count
  %first = select i1 %is_own, i64 %front, i64 %from_back
  %last = add i64 %first, %count
  call void @pool.run_units(i64 %first, i64 %last)
  %more_finished = add i64 %finished, %count
  br label %look
move_on:
  %following = add i64 %owner, 1
  %wraps = icmp uge i64 %following, %threads
  %next_owner = select i1 %wraps, i64 0, i64 %following
  %is_round = icmp eq i64 %next_owner, %self
  br i1 %is_round, label %leave, label %look
leave:
  %is_idle = icmp eq i64 %finished, 0
  br i1 %is_idle, label %done, label %report
report:
  %before = atomicrmw sub ptr @pool.unfinished, i64 %finished release
  br label %done
done:
  ret void
}

define internal void @pool.run_units(i64 %first, i64 %last) alwaysinline nounwind {
  %earlier = load atomic i32, ptr getelementptr (%pool.job, ptr @pool.job, i32 0, i32 5) monotonic, align 4
  %has_failed = icmp ne i32 %earlier, 0
  br i1 %has_failed, label %done, label %run
run:
  %task = load ptr, ptr getelementptr (%pool.job, ptr @pool.job, i32 0, i32 1)
  %closure = load ptr, ptr getelementptr (%pool.job, ptr @pool.job, i32 0, i32 2)
  %begin = call i64 @pool.first_iteration(i64 %first)
  %end = call i64 @pool.first_iteration(i64 %last)
  %result = call i32 %task(ptr %closure, i64 %begin, i64 %end)
  %fails = icmp ne i32 %result, 0
  br i1 %fails, label %fail, label %done
fail:
  store atomic i32 %result, ptr getelementptr (%pool.job, ptr @pool.job, i32 0, i32 5) monotonic, align 4
  br label %done
done:
  ret void
}

define internal i64 @pool.first_iteration(i64 %unit) alwaysinline nounwind {
  %length = load i64, ptr getelementptr (%pool.job, ptr @pool.job, i32 0, i32 3)
  %longer = load i64, ptr getelementptr (%pool.job, ptr @pool.job, i32 0, i32 4)
  %base = mul i64 %unit, %length
  %extra = call i64 @llvm.umin.i64(i64 %unit, i64 %longer)
  %iteration = add i64 %base, %extra
  ret i64 %iteration
}

define internal void @pool.await_units() alwaysinline nounwind {
entry:
  br label %look
look:
  %spins = phi i64 [ 0, %entry ], [ %more_spins, %wait ]
  %unfinished = load atomic i64, ptr @pool.unfinished acquire, align 8
  %is_done = icmp eq i64 %unfinished, 0
  br i1 %is_done, label %done, label %wait
wait:
  %more_spins = add i64 %spins, 1
  call i1 @pool.spin(i64 %more_spins)
  br label %look
done:
  ret void
}

define internal ptr @pool.work(ptr %argument) nounwind {
entry:
  %self = ptrtoint ptr %argument to i64
  %masks = alloca %system.masks
  br label %serve
serve:
  %epoch = load atomic i64, ptr @pool.job acquire, align 8
  %core = call i32 @system.current_core()
  %caller_core = load atomic i32, ptr @pool.caller_core monotonic, align 4
  %is_crowding = icmp eq i32 %core, %caller_core
  br i1 %is_crowding, label %step_aside, label %help
step_aside:
  call void @system.bar_core(ptr %masks, i32 %core)
  call void @system.unbar_core(ptr %masks)
  br label %help
help:
  call void @pool.drain(i64 %self)
  call void @pool.await_job(i64 %epoch, ptr %masks)
  br label %serve
}

; Return once the epoch has moved on from %seen: spin for half a millisecond, then sleep.
define internal void @pool.await_job(i64 %seen, ptr %masks) alwaysinline nounwind {
entry:
  %start = call i64 @pool.nanoseconds()
  br label %look
look:
  %spins = phi i64 [ 0, %entry ], [ %more_spins, %wait ], [ %more_spins, %clock ]
  %epoch = load atomic i64, ptr @pool.job monotonic, align 8
  %is_same = icmp eq i64 %epoch, %seen
  br i1 %is_same, label %wait, label %done
wait:
  %more_spins = add i64 %spins, 1
  %has_yielded = call i1 @pool.spin(i64 %more_spins)
  br i1 %has_yielded, label %clock, label %look
clock:
  %now = call i64 @pool.nanoseconds()
  %waited = sub i64 %now, %start
  %is_brief = icmp ult i64 %waited, 500000
  br i1 %is_brief, label %look, label %lock
lock:
  %caller_core = load atomic i32, ptr @pool.caller_core monotonic, align 4
  call void @system.bar_core(ptr %masks, i32 %caller_core)
  call i32 @pthread_mutex_lock(ptr @pool.mutex)
  br label %recheck
recheck:
  store atomic i64 1, ptr @pool.has_sleepers seq_cst, align 8
  %latest = load atomic i64, ptr @pool.job seq_cst, align 8
  %is_still_same = icmp eq i64 %latest, %seen
  br i1 %is_still_same, label %sleep, label %unlock
sleep:
  call i32 @pthread_cond_wait(ptr @pool.condition, ptr @pool.mutex)
  br label %recheck
unlock:
  call i32 @pthread_mutex_unlock(ptr @pool.mutex)
  call void @system.unbar_core(ptr %masks)
  br label %done
done:
  ret void
}

; One round of a spin. Every 128th gives the core away, in case the awaited thread needs it, and returns true.
; The other rounds run the processor's own instruction for a spinning thread.
define internal i1 @pool.spin(i64 %round) alwaysinline nounwind {
  %phase = and i64 %round, 127
  %yields = icmp eq i64 %phase, 0
  br i1 %yields, label %yield, label %pause
yield:
  call i32 @sched_yield()
  ret i1 true
pause:
  $relax
  ret i1 false
}

define internal i64 @pool.nanoseconds() nounwind {
  %time = alloca { i64, i64 }
  call i32 @timespec_get(ptr %time, i32 1)
  %seconds = load i64, ptr %time
  %fraction_field = getelementptr i64, ptr %time, i64 1
  %fraction = load i64, ptr %fraction_field
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %fraction
  ret i64 %total
}

; The number of threads, the caller included. A worker that cannot be created just leaves its queue to the others.
define internal i64 @pool.started_threads() alwaysinline nounwind {
entry:
  %attributes = alloca [16 x i64], align 16
  %handle = alloca i64
  %known = load atomic i64, ptr @pool.threads monotonic, align 8
  %is_started = icmp ne i64 %known, 0
  br i1 %is_started, label %started, label %start
started:
  ret i64 %known
start:
  %allowed = call i64 @system.allowed_cores()
  %threads = call i64 @pool.wanted_threads(i64 %allowed)
  %has_room = icmp ule i64 %threads, %allowed
  store i1 %has_room, ptr @pool.has_room
  store atomic i64 %threads, ptr @pool.threads monotonic, align 8
  call i32 @pthread_mutex_init(ptr @pool.mutex, ptr null)
  call i32 @pthread_cond_init(ptr @pool.condition, ptr null)
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 4194304)
  br label %next
next:
  %thread = phi i64 [ 1, %start ], [ %following, %create ]
  %is_complete = icmp eq i64 %thread, %threads
  br i1 %is_complete, label %done, label %create
create:
  %argument = inttoptr i64 %thread to ptr
  call i32 @pthread_create(ptr %handle, ptr %attributes, ptr @pool.work, ptr %argument)
  %following = add i64 %thread, 1
  br label %next
done:
  call i32 @pthread_attr_destroy(ptr %attributes)
  ret i64 %threads
}

; `thread_count` in targets/host.py decides likewise.
define internal i64 @pool.wanted_threads(i64 %allowed) alwaysinline nounwind {
  %quota = call i64 @host.core_quota()
  %cores = call i64 @llvm.umin.i64(i64 %allowed, i64 %quota)
  %capped = call i64 @llvm.umin.i64(i64 %cores, i64 256)
  %detected = call i64 @llvm.umax.i64(i64 %capped, i64 1)
  %usual = call i64 @pool.setting(ptr @pool.openmp_variable, i64 %detected)
  %threads = call i64 @pool.setting(ptr @pool.variable, i64 %usual)
  ret i64 %threads
}

; The count from 1 to 256 with which an environment variable begins, or else %default.
define internal i64 @pool.setting(ptr %variable, i64 %default) nounwind {
  %text = call ptr @getenv(ptr %variable)
  %is_unset = icmp eq ptr %text, null
  br i1 %is_unset, label %unset, label %parse
parse:
  %asked = call i64 @atol(ptr %text)
  %others = sub i64 %asked, 1
  %is_valid = icmp ult i64 %others, 256
  %count = select i1 %is_valid, i64 %asked, i64 %default
  ret i64 %count
unset:
  ret i64 %default
}

declare i32 @sched_yield()
declare ptr @getenv(ptr)
declare i64 @atol(ptr)
declare i32 @timespec_get(ptr, i32)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
