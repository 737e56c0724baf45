#pragma once

#include "Driver.h"
#include <memory>
#include <vector>

namespace TorchOpPlugin {

/**
 * A Context in the primary CUDA context, with its inner Contexts, and the stream that they are on.
 *
 * OpenMM queues everything on the default stream, where Contexts wait for each other. A stream of
 * its own slows a lone Context by 5 to 11%, so a group has one only while other threads step too.
 * That stream is a blocking one: CUDA orders it with the default stream, which OpenMM still uses
 * for CCMA, and torch for all that is not captured.
 */
class StreamGroup : NonCopyable {
public:
    /** Put a new CudaContext in the group of the one that it is linked to, or in a new one. */
    static void enroll(OpenMM::CudaContext& cu, const OpenMM::CudaContext* linked);
    /** Null if it was not enrolled. The group lives as long as `cu`. */
    static StreamGroup* of(const OpenMM::CudaContext& cu);
    /** Whether `cu` now queues its work on a stream that its group made. It may be in no group. */
    static bool isOnOwnStream(OpenMM::ComputeContext& cu);

    /** Call at the start of an evaluation. It may move the group to the other stream. */
    void noteEvaluation();

private:
    class Member;
    struct Traffic;

    explicit StreamGroup(Traffic& traffic) : traffic(traffic) {}
    void moveTo(const OpenMM::ComputeQueue& queue);

    Traffic& traffic;
    std::vector<OpenMM::CudaContext*> members;
    OpenMM::ComputeQueue defaultQueue, ownQueue;
    /** How many more evaluations without company the group stays on its own stream. */
    int remaining = 0;
};

} // namespace TorchOpPlugin
