; What the pool and the heap need from an operating system, in terms of POSIX alone. linux.ll has the same functions.

%system.masks = type {} ; a worker's state between `bar_core` and `unbar_core`

; The processors on which this process may run. The number of _SC_NPROCESSORS_ONLN differs between systems.
define internal i64 @system.allowed_cores() alwaysinline nounwind {
  %online = call i64 @sysconf(i32 $online_processors)
  %is_known = icmp sgt i64 %online, 0
  %cores = select i1 %is_known, i64 %online, i64 1
  ret i64 %cores
}

; The core that this thread is on, or -1.
define internal i32 @system.current_core() alwaysinline nounwind {
  ret i32 -1
}

; Keep this thread off a core until `unbar_core`. It is only a hint, and POSIX cannot place threads.
define internal void @system.bar_core(ptr %masks, i32 %core) alwaysinline nounwind {
  ret void
}

define internal void @system.unbar_core(ptr %masks) alwaysinline nounwind {
  ret void
}

; A hint for a new block of the heap.
define internal void @system.prefer_huge_pages(ptr %block, i64 %bytes) alwaysinline nounwind {
  ret void
}

declare i64 @sysconf(i32)
