; What the host of an exported kernel does, in terms of POSIX alone. It is called when the pool starts.

; The cores that the pool may use, or the largest number. Workers are about to sleep in this code, so a shared library
; first opens itself once more, and dlclose then leaves it mapped.
define internal i64 @host.prepare_pool() nounwind {
  %info = alloca [4 x ptr]
  %found = call i32 @dladdr(ptr @host.prepare_pool, ptr %info)
  %is_known = icmp ne i32 %found, 0
  br i1 %is_known, label %hold, label %done
hold:
  %file = load ptr, ptr %info
  call ptr @dlopen(ptr %file, i32 1)
  br label %done
done:
  ret i64 -1
}

declare i32 @dladdr(ptr, ptr)
declare ptr @dlopen(ptr, i32)
