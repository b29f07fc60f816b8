; The functions of portable.ll, with what Linux adds: the affinity of threads, and huge pages.

%system.masks = type { [128 x i64], [128 x i64], i1 } ; the affinity before, the one now, whether they differ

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

define internal i32 @system.current_core() alwaysinline nounwind {
  %core = call i32 @sched_getcpu()
  ret i32 %core
}

; Keep this thread off %core, if it has another, until `unbar_core`.
define internal void @system.bar_core(ptr %masks, i32 %core) noinline nounwind {
  %now = getelementptr %system.masks, ptr %masks, i32 0, i32 1
  %flag = getelementptr %system.masks, ptr %masks, i32 0, i32 2
  store i1 false, ptr %flag
  %is_known = icmp ult i32 %core, 8192
  br i1 %is_known, label %read, label %done
read:
  %read_status = call i32 @sched_getaffinity(i32 0, i64 1024, ptr %masks)
  %was_read = icmp eq i32 %read_status, 0
  br i1 %was_read, label %bar, label %done
bar:
  call ptr @memcpy(ptr %now, ptr %masks, i64 1024)
  %position = lshr i32 %core, 5
  %place = getelementptr i32, ptr %now, i32 %position
  %word = load i32, ptr %place
  %shift = and i32 %core, 31
  %bit = shl i32 1, %shift
  %others = xor i32 %bit, -1
  %cleared = and i32 %word, %others
  store i32 %cleared, ptr %place
  %status = call i32 @sched_setaffinity(i32 0, i64 1024, ptr %now)
  %is_barred = icmp eq i32 %status, 0
  store i1 %is_barred, ptr %flag
  br label %done
done:
  ret void
}

; An affinity that somebody else has set meanwhile stands.
define internal void @system.unbar_core(ptr %masks) noinline nounwind {
  %found = alloca [128 x i64]
  %now = getelementptr %system.masks, ptr %masks, i32 0, i32 1
  %flag = getelementptr %system.masks, ptr %masks, i32 0, i32 2
  %is_barred = load i1, ptr %flag
  br i1 %is_barred, label %compare, label %done
compare:
  call i32 @sched_getaffinity(i32 0, i64 1024, ptr %found)
  %difference = call i32 @memcmp(ptr %found, ptr %now, i64 1024)
  %is_ours = icmp eq i32 %difference, 0
  br i1 %is_ours, label %restore, label %done
restore:
  call i32 @sched_setaffinity(i32 0, i64 1024, ptr %masks)
  br label %done
done:
  ret void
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

declare i32 @sched_getcpu()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @sched_setaffinity(i32, i64, ptr)
declare ptr @memcpy(ptr, ptr, i64)
declare i32 @memcmp(ptr, ptr, i64)
declare i32 @madvise(ptr, i64, i32)
declare i64 @llvm.ctpop.i64(i64)
