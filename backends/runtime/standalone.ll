; The runtime's host in an exported kernel, which has only the C library. Each system adds `@host.prepare_pool`.

@llvm.global_ctors = appending global [1 x { i32, ptr, ptr }] [{ i32, ptr, ptr } { i32 65535, ptr @host.start, ptr null }]

define internal void @host.start() nounwind {
  call i32 @pthread_atfork(ptr null, ptr null, ptr @host.after_fork)
  ret void
}

define internal void @host.after_fork() nounwind {
  call void @pool.forget()
  call void @heap.recover()
  ret void
}

define internal i64 @host.memory_limit() alwaysinline nounwind {
  ret i64 281474976710656
}

declare i32 @pthread_atfork(ptr, ptr, ptr)
