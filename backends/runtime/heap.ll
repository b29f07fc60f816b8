; The memory of temporaries: lw_alloc and lw_free.
;
; malloc gives large blocks back to the system, so each call of a kernel would fault their pages in again. Freed blocks
; of 32 KiB or more therefore wait in a list, newest first, of at most 256 blocks and 256 MiB. A block begins with a
; header of 64 bytes.

%heap.header = type { ptr, i64, i64 } ; next in the list, bytes after the header, the thread that freed it

@heap.list = internal global ptr null, align 128
@heap.locked = internal global i64 0

define weak ptr @lw_alloc(i64 %bytes) nounwind {
entry:
  %result = alloca ptr
  %limit = call i64 @host.memory_limit()
  %is_too_large = icmp ugt i64 %bytes, %limit
  br i1 %is_too_large, label %fail, label %sized
sized:
  %is_large = icmp uge i64 %bytes, 32768
  br i1 %is_large, label %search, label %fresh
search:
  %kept = call ptr @heap.take(i64 %bytes)
  %is_missing = icmp eq ptr %kept, null
  br i1 %is_missing, label %fresh, label %done
fresh:
  %total = add i64 %bytes, 64
  %status = call i32 @posix_memalign(ptr %result, i64 64, i64 %total)
  %has_failed = icmp ne i32 %status, 0
  br i1 %has_failed, label %fail, label %made
made:
  %new = load ptr, ptr %result
  call void @system.prefer_huge_pages(ptr %new, i64 %total)
  %size_field = getelementptr %heap.header, ptr %new, i32 0, i32 1
  store i64 %bytes, ptr %size_field
  br label %done
done:
  %block = phi ptr [ %kept, %search ], [ %new, %made ]
  %memory = getelementptr i8, ptr %block, i64 64
  ret ptr %memory
fail:
  ret ptr null
}

define weak void @lw_free(ptr %memory) nounwind {
  %is_null = icmp eq ptr %memory, null
  br i1 %is_null, label %done, label %sort
sort:
  %block = getelementptr i8, ptr %memory, i64 -64
  %size_field = getelementptr %heap.header, ptr %block, i32 0, i32 1
  %bytes = load i64, ptr %size_field
  %is_large = icmp uge i64 %bytes, 32768
  %fits = icmp ule i64 %bytes, 268435456
  %is_kept = and i1 %is_large, %fits
  br i1 %is_kept, label %keep, label %release
release:
  call void @free(ptr %block)
  br label %done
keep:
  %self = call i64 @pthread_self()
  %owner_field = getelementptr %heap.header, ptr %block, i32 0, i32 2
  store i64 %self, ptr %owner_field
  call void @heap.lock()
  %newest = load ptr, ptr @heap.list
  store ptr %newest, ptr %block
  store ptr %block, ptr @heap.list
  %excess = call ptr @heap.cut_excess()
  store atomic i64 0, ptr @heap.locked release, align 8
  call void @heap.release_all(ptr %excess)
  br label %done
done:
  ret void
}

; In the child of a fork, the list is sound unless another thread was changing it.
define internal void @heap.recover() nounwind {
  %locked = load i64, ptr @heap.locked
  %is_sound = icmp eq i64 %locked, 0
  %newest = load ptr, ptr @heap.list
  %list = select i1 %is_sound, ptr %newest, ptr null
  store ptr %list, ptr @heap.list
  store i64 0, ptr @heap.locked
  ret void
}

; Unlink a block of %bytes to twice that. One that this thread freed is best, since its cache may still hold it.
define internal ptr @heap.take(i64 %bytes) alwaysinline nounwind {
entry:
  %self = call i64 @pthread_self()
  call void @heap.lock()
  br label %walk
walk:
  %link = phi ptr [ @heap.list, %entry ], [ %block, %judge ]
  %best = phi ptr [ null, %entry ], [ %better, %judge ]
  %block = load ptr, ptr %link
  %is_end = icmp eq ptr %block, null
  br i1 %is_end, label %chosen, label %judge
judge:
  %size_field = getelementptr %heap.header, ptr %block, i32 0, i32 1
  %size = load i64, ptr %size_field
  %spare = sub i64 %size, %bytes
  %fits = icmp ule i64 %spare, %bytes
  %better = select i1 %fits, ptr %link, ptr %best
  %owner_field = getelementptr %heap.header, ptr %block, i32 0, i32 2
  %owner = load i64, ptr %owner_field
  %is_own = icmp eq i64 %owner, %self
  %is_ideal = and i1 %fits, %is_own
  br i1 %is_ideal, label %chosen, label %walk
chosen:
  %choice = phi ptr [ %best, %walk ], [ %link, %judge ]
  %is_missing = icmp eq ptr %choice, null
  br i1 %is_missing, label %done, label %unlink
unlink:
  %taken = load ptr, ptr %choice
  %after = load ptr, ptr %taken
  store ptr %after, ptr %choice
  br label %done
done:
  %result = phi ptr [ null, %chosen ], [ %taken, %unlink ]
  store atomic i64 0, ptr @heap.locked release, align 8
  ret ptr %result
}

; Cut the list where it passes its limits, and return the part that was cut off.
define internal ptr @heap.cut_excess() alwaysinline nounwind {
entry:
  br label %walk
walk:
  %link = phi ptr [ @heap.list, %entry ], [ %block, %weigh ]
  %count = phi i64 [ 0, %entry ], [ %new_count, %weigh ]
  %total = phi i64 [ 0, %entry ], [ %new_total, %weigh ]
  %block = load ptr, ptr %link
  %is_end = icmp eq ptr %block, null
  br i1 %is_end, label %done, label %weigh
weigh:
  %size_field = getelementptr %heap.header, ptr %block, i32 0, i32 1
  %size = load i64, ptr %size_field
  %new_total = add i64 %total, %size
  %new_count = add i64 %count, 1
  %is_heavy = icmp ugt i64 %new_total, 268435456
  %is_long = icmp ugt i64 %new_count, 256
  %is_over = or i1 %is_heavy, %is_long
  br i1 %is_over, label %cut, label %walk
cut:
  store ptr null, ptr %link
  br label %done
done:
  ret ptr %block
}

define internal void @heap.release_all(ptr %first) alwaysinline nounwind {
entry:
  br label %walk
walk:
  %block = phi ptr [ %first, %entry ], [ %next, %release ]
  %is_end = icmp eq ptr %block, null
  br i1 %is_end, label %done, label %release
release:
  %next = load ptr, ptr %block
  call void @free(ptr %block)
  br label %walk
done:
  ret void
}

define internal void @heap.lock() nounwind {
entry:
  br label %try
try:
  %spins = phi i64 [ 0, %entry ], [ %more_spins, %wait ]
  %was_locked = atomicrmw xchg ptr @heap.locked, i64 1 acquire
  %is_ours = icmp eq i64 %was_locked, 0
  br i1 %is_ours, label %done, label %wait
wait:
  %more_spins = add i64 %spins, 1
  call i1 @pool.spin(i64 %more_spins)
  br label %try
done:
  ret void
}

declare i32 @posix_memalign(ptr, i64, i64)
declare void @free(ptr)
declare i64 @pthread_self()
