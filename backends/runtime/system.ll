; What the pool and the heap need from Linux and from the processor. $relax is the instruction for a spinning thread.

; One round of a spin. Every 128th gives the core away, in case the awaited thread needs it, and returns true.
define internal i1 @system.spin(i64 %round) alwaysinline nounwind {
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

define internal i64 @system.allowed_cores() alwaysinline nounwind {
entry:
  %mask = alloca [128 x i64]
  %status = call i32 @sched_getaffinity(i32 0, i64 1024, ptr %mask)
  %has_failed = icmp ne i32 %status, 0
  br i1 %has_failed, label %unknown, label %count
count:
  %position = phi i64 [ 0, %entry ], [ %next, %count ]
  %sum = phi i64 [ 0, %entry ], [ %new_sum, %count ]
  %place = getelementptr i64, ptr %mask, i64 %position
  %word = load i64, ptr %place
  %bits = call i64 @llvm.ctpop.i64(i64 %word)
  %new_sum = add i64 %sum, %bits
  %next = add i64 %position, 1
  %is_end = icmp eq i64 %next, 128
  br i1 %is_end, label %done, label %count
done:
  ret i64 %new_sum
unknown:
  ret i64 1
}

; Ask for huge pages (MADV_HUGEPAGE) in a block of 4 MiB or more, as NumPy does for its arrays.
define internal void @system.prefer_huge_pages(ptr %block, i64 %bytes) alwaysinline nounwind {
  %is_large = icmp uge i64 %bytes, 4194304
  br i1 %is_large, label %advise, label %done
advise:
  %address = ptrtoint ptr %block to i64
  %negated = sub i64 0, %address
  %skipped = and i64 %negated, 65535
  %start = getelementptr i8, ptr %block, i64 %skipped
  %length = sub i64 %bytes, %skipped
  call i32 @madvise(ptr %start, i64 %length, i32 14)
  br label %done
done:
  ret void
}

define internal void @system.after_fork() nounwind {
  call void @pool.forget()
  call void @heap.recover()
  ret void
}

declare i32 @sched_yield()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @madvise(ptr, i64, i32)
declare i64 @llvm.ctpop.i64(i64)
