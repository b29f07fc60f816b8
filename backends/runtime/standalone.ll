; The runtime's host in an exported kernel, which has only the C library. Each system has a file with the rest.

@llvm.global_ctors = appending global [1 x { i32, ptr, ptr }] [{ i32, ptr, ptr } { i32 65535, ptr @host.start, ptr null }]

define internal void @host.start() nounwind {
  call void @host.stay_loaded()
  call i32 @pthread_atfork(ptr null, ptr null, ptr @pool.after_fork)
  ret void
}

define internal i64 @host.memory_limit() alwaysinline nounwind {
  ret i64 281474976710656
}

declare i32 @pthread_atfork(ptr, ptr, ptr)
