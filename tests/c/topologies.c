/* Graphs, and the less usual ways to make groups and communicators. */
#include "check.h"

static int size_of(MPI_Comm comm) {
    int ranks = 0, one = 1;
    if (comm != MPI_COMM_NULL) MPI_Allreduce(&one, &ranks, 1, MPI_INT, MPI_SUM, comm);
    return ranks;
}

/* A star round rank 0, of the first three ranks. */
static void graph(void) {
    int ends[3] = {2, 3, 4}, edges[4] = {1, 2, 0, 0}, got_ends[3], got[4], nodes, count, periods = 0, three = 3;
    MPI_Comm star;
    MPI_Graph_map(WORLD, 3, ends, edges, &nodes);
    MPI_Cart_map(WORLD, 1, &three, &periods, &count);
    EXPECT(nodes == count && count == (rank < 3 ? rank : MPI_UNDEFINED), 1);
    MPI_Graph_create(WORLD, 3, ends, edges, 0, &star);
    EXPECT(size_of(star), rank < 3 ? 3 : 0);
    if (rank >= 3) return;
    MPI_Topo_test(star, &count);
    EXPECT(count, MPI_GRAPH);
    MPI_Graphdims_get(star, &nodes, &count);
    MPI_Graph_get(star, nodes, count, got_ends, got);
    EXPECT(nodes == 3 && count == 4 && !memcmp(got, edges, sizeof got) && !memcmp(got_ends, ends, sizeof ends), 1);
    MPI_Graph_neighbors_count(star, 0, &count);
    MPI_Graph_neighbors(star, 0, 2, got);
    EXPECT(count == 2 && got[1] == 2, 1);
    MPI_Neighbor_allgather(&rank, 1, MPI_INT, got, 1, MPI_INT, star);
    EXPECT(got[0], rank == 0);
    MPI_Comm_free(&star);
}

static void check_ring(MPI_Comm ring, int has_weights) {
    int in, out, is_weighted, source, destination, weights[2] = {0}, got;
    MPI_Comm twin;
    MPI_Comm_dup(ring, &twin);
    MPI_Comm_free(&ring);
    MPI_Dist_graph_neighbors_count(twin, &in, &out, &is_weighted);
    EXPECT(in == 1 && out == 1 && is_weighted == has_weights, 1);
    MPI_Dist_graph_neighbors(twin, 1, &source, &weights[0], 1, &destination, &weights[1]);
    EXPECT(source == previous && destination == next, 1);
    if (has_weights) EXPECT(weights[0] == 10 + previous && weights[1] == 10 + rank, 1);
    MPI_Neighbor_alltoall(&rank, 1, MPI_INT, &got, 1, MPI_INT, twin);
    EXPECT(got, previous);
    MPI_Comm_free(&twin);
}

static void distributed_graphs(void) {
    int one = 1, after_next = (next + 1) % size, weight = 10 + next, *volatile unweighted = MPI_UNWEIGHTED;
    MPI_Comm ring;
    MPI_Dist_graph_create_adjacent(WORLD, 1, &previous, unweighted, 1, &next, unweighted, MPI_INFO_NULL, 0, &ring);
    check_ring(ring, 0);
    /* Each rank names an edge that is not its own. */
    MPI_Dist_graph_create(WORLD, 1, &next, &one, &after_next, &weight, MPI_INFO_NULL, 0, &ring);
    check_ring(ring, 1);
}

/* Both neighbours are this rank, and each part must arrive on the other side. */
static void ring_of_one(void) {
    int one = 1, out[2] = {1, 2}, in[2];
    MPI_Comm ring;
    MPI_Cart_create(MPI_COMM_SELF, 1, &one, &one, 0, &ring);
    MPI_Neighbor_alltoall(out, 1, MPI_INT, in, 1, MPI_INT, ring);
    EXPECT(in[0] == 2 && in[1] == 1, 1);
    MPI_Comm_free(&ring);
}

static void groups(void) {
    int odd_ranks[1][3] = {{(size - 2) | 1, 0, -2}}, place;
    MPI_Group all, own;
    MPI_Comm comm;
    MPI_Comm_group(WORLD, &all);
    if (rank % 2) MPI_Group_range_incl(all, 1, odd_ranks, &own);
    else MPI_Group_range_excl(all, 1, odd_ranks, &own);
    /* The even ranks finish before the odd ones begin. */
    if (rank % 2) MPI_Barrier(WORLD);
    MPI_Comm_create_group(WORLD, own, 3, &comm);
    if (rank % 2 == 0) MPI_Barrier(WORLD);
    MPI_Comm_rank(comm, &place);
    EXPECT(place, rank % 2 ? size / 2 - 1 - rank / 2 : rank / 2);
    EXPECT(size_of(comm), (size + 1 - rank % 2) / 2);
    MPI_Comm_test_inter(comm, &place);
    EXPECT(place, 0);
    MPI_Comm_free(&comm);
    MPI_Comm_get_parent(&comm);
    EXPECT(comm == MPI_COMM_NULL, 1);
}

/* Ranks start two duplicates in different orders, and make a third meanwhile. */
static void duplicates(void) {
    MPI_Comm parents[3], made[3];
    MPI_Request requests[3];
    int got[3], first = rank % 2;
    for (int i = 0; i < 3; i++) MPI_Comm_dup(WORLD, &parents[i]);
    MPI_Comm_idup(parents[first], &made[first], &requests[0]);
    MPI_Comm_idup_with_info(parents[!first], MPI_INFO_NULL, &made[!first], &requests[1]);
    MPI_Comm_dup(parents[2], &made[2]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < 3; i++) MPI_Irecv(&got[i], 1, MPI_INT, previous, 0, made[i], &requests[i]);
    for (int i = 2; i >= 0; i--) MPI_Send(&i, 1, MPI_INT, next, 0, made[i]);
    MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < 3; i++) {
        EXPECT(got[i], i);
        MPI_Comm_free(&made[i]);
        MPI_Comm_free(&parents[i]);
    }
}

static void hardware(void) {
    MPI_Comm node, guided;
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_HW_GUIDED, 0, MPI_INFO_NULL, &guided);
    EXPECT(guided == MPI_COMM_NULL, 1);
    MPI_Info_set(info, "mpi_hw_resource_type", "mpi_shared_memory");
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_HW_GUIDED, 0, info, &guided);
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    EXPECT(size_of(guided), size_of(node));
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_HW_UNGUIDED, 0, MPI_INFO_NULL, &guided);
    EXPECT(size_of(guided) < size, 1);
}

int main(void) {
    MPI_Init(NULL, NULL);
    begin();
    graph();
    distributed_graphs();
    ring_of_one();
    groups();
    duplicates();
    hardware();
    return end();
}
