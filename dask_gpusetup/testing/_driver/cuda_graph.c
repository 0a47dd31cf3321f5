/* The driver API: graphs that were captured.
 *
 * A graph is its operations in the order of capture. Running them one after another
 * honours every dependency, so no edges are kept. */
#include "cuda_queue.h"

#include <stdlib.h>

struct CUgraph_st {
    enum handle_kind kind;
    size_t count;
    struct operation **operations;
};

struct CUgraphExec_st {
    struct CUgraph_st graph;
    struct work *last_launch; /* launches of one executable graph never overlap */
};

CUgraph graph_new(void)
{
    return handle_new(GRAPH, sizeof(struct CUgraph_st));
}

CUresult graph_add(CUgraph graph, struct operation *operation)
{
    struct operation **all = realloc(graph->operations, (graph->count + 1) * sizeof *all);
    if (!all)
        return CUDA_ERROR_OUT_OF_MEMORY;
    graph->operations = all;
    all[graph->count++] = operation;
    operation->users++;
    return CUDA_SUCCESS;
}

void graph_delete(CUgraph graph)
{
    while (graph->count)
        operation_put(graph->operations[--graph->count]);
    free(graph->operations);
    handle_delete(graph);
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count)
{
    ENTER();
    REQUIRE(handle_is(graph, GRAPH) && count);
    for (size_t i = 0; nodes && i < *count; i++)
        nodes[i] = i < graph->count ? (CUgraphNode)graph->operations[i] : NULL;
    if (!nodes || *count > graph->count)
        *count = graph->count;
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph)
{
    ENTER();
    REQUIRE(handle_is(graph, GRAPH) && !is_being_captured(graph));
    graph_delete(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *made, CUgraph graph,
                                     UNUSED unsigned long long flags)
{
    ENTER();
    REQUIRE(made && handle_is(graph, GRAPH));
    CUgraphExec executable = handle_new(EXECUTABLE_GRAPH, sizeof *executable);
    if (!executable)
        return CUDA_ERROR_OUT_OF_MEMORY;
    for (size_t i = 0; i < graph->count; i++) {
        if (graph_add(&executable->graph, graph->operations[i])) {
            graph_delete(&executable->graph);
            return CUDA_ERROR_OUT_OF_MEMORY;
        }
    }
    *made = executable;
    return CUDA_SUCCESS;
}

CUresult cuGraphUpload(CUgraphExec executable, CUstream stream)
{
    ENTER();
    REQUIRE(handle_is(executable, EXECUTABLE_GRAPH));
    return stream_open(stream, &stream);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream)
{
    ENTER();
    TRY(stream_open(stream, &stream));
    REQUIRE(handle_is(executable, EXECUTABLE_GRAPH));
    if (stream->capture)
        return capture_refuse(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    TRY(queue_work(stream, NULL, executable->last_launch, NULL));
    for (size_t i = 0; i < executable->graph.count; i++)
        TRY(queue_work(stream, executable->graph.operations[i], NULL, NULL));
    work_put(executable->last_launch);
    executable->last_launch = NULL;
    return queue_work(stream, NULL, NULL, &executable->last_launch);
}

CUresult cuGraphExecDestroy(CUgraphExec executable)
{
    ENTER();
    REQUIRE(handle_is(executable, EXECUTABLE_GRAPH));
    work_put(executable->last_launch);
    graph_delete(&executable->graph);
    return CUDA_SUCCESS;
}

/* No graph owns memory here, so every count of it is 0. */
CUresult cuDeviceGetGraphMemAttribute(CUdevice ordinal,
                                      UNUSED CUgraphMem_attribute attribute, void *bytes)
{
    TRY(initialized());
    REQUIRE(bytes);
    *(cuuint64_t *)bytes = 0;
    return check_ordinal(ordinal);
}

CUresult cuDeviceSetGraphMemAttribute(CUdevice ordinal,
                                      UNUSED CUgraphMem_attribute attribute, void *bytes)
{
    TRY(initialized());
    REQUIRE(bytes && !*(const cuuint64_t *)bytes);
    return check_ordinal(ordinal);
}
