/* cuda_runtime.h includes this file of NVIDIA's compiler. A host compiler needs none of it. */
