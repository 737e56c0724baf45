#include "StreamGroup.h"
#include "CudaQueue.h"
#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <thread>

using namespace OpenMM;

namespace TorchOpPlugin {
namespace {

/** Longer than a thread gets ahead of the others, and short beside a run. */
constexpr int EvaluationsUntilAlone = 1000;

/** Never destroyed, because Contexts may outlive static objects at exit. */
struct Directory {
    std::mutex mutex;
    std::map<const CudaContext*, std::shared_ptr<StreamGroup>> groups;
}& directory = *new Directory;

/** OpenMM's own queues are non-blocking. */
class BlockingQueue : public CudaQueue {
public:
    explicit BlockingQueue(CUcontext context) : CudaQueue(create(context)), context(context) {}
    ~BlockingQueue() override {
        ContextScope scope(context);
        cuStreamDestroy(getStream());
    }

private:
    static CUstream create(CUcontext context) {
        ContextScope scope(context);
        CUstream stream;
        check(cuStreamCreate(&stream, CU_STREAM_DEFAULT), "create a stream");
        return stream;
    }
    CUcontext context;
};

struct Protected : ComputeContext {
    static ComputeQueue& defaultQueueOf(ComputeContext& cc) { return cc.*&Protected::defaultQueue; }
};

} // namespace

/** Who evaluated last on a device. */
struct StreamGroup::Traffic {
    std::atomic<const StreamGroup*> group{nullptr};
    std::atomic<std::thread::id> thread{};
};

/** A CudaContext owns its listeners, so this one leaves the group when that goes. */
class StreamGroup::Member : public ComputeContext::ReorderListener {
public:
    explicit Member(CudaContext& cu) : cu(cu) {}
    ~Member() override {
        std::lock_guard lock(directory.mutex);
        auto entry = directory.groups.extract(&cu);
        std::vector<CudaContext*>& members = entry.mapped()->members;
        members.erase(std::find(members.begin(), members.end(), &cu));
    }
    void execute() override {}

private:
    CudaContext& cu;
};

void StreamGroup::enroll(CudaContext& cu, const CudaContext* linked) {
    static auto& devices = *new std::map<CUdevice, Traffic>;
    std::lock_guard lock(directory.mutex);
    auto found = directory.groups.find(linked);
    std::shared_ptr<StreamGroup> group;
    if (found != directory.groups.end()) {
        group = found->second;
    } else {
        group.reset(new StreamGroup(devices[cu.getDevice()]));
        group->defaultQueue = Protected::defaultQueueOf(cu);
    }
    group->members.push_back(&cu);
    directory.groups[&cu] = group;
    cu.addReorderListener(new Member(cu));
}

StreamGroup* StreamGroup::of(const CudaContext& cu) {
    std::lock_guard lock(directory.mutex);
    auto found = directory.groups.find(&cu);
    return found == directory.groups.end() ? nullptr : found->second.get();
}

bool StreamGroup::isOnOwnStream(ComputeContext& cu) {
    // With several devices a worker may be changing the current queue, but never the default one.
    const ComputeQueue& queue = Protected::defaultQueueOf(cu);
    return dynamic_cast<BlockingQueue*>(queue.get()) != nullptr && cu.getCurrentQueue() == queue;
}

void StreamGroup::noteEvaluation() {
    const std::thread::id thread = std::this_thread::get_id();
    const StreamGroup* last = traffic.group.exchange(this, std::memory_order_relaxed);
    const bool isOtherThread = traffic.thread.exchange(thread, std::memory_order_relaxed) != thread;
    if (isOtherThread && last != nullptr && last != this) {
        if (remaining == 0) {
            if (!ownQueue)
                ownQueue = std::make_shared<BlockingQueue>(members.front()->getContext());
            moveTo(ownQueue);
        }
        remaining = EvaluationsUntilAlone;
    } else if (remaining > 0 && --remaining == 0) {
        moveTo(defaultQueue);
    }
}

void StreamGroup::moveTo(const ComputeQueue& queue) {
    // The GPU keeps the order anyway, but the host will wait for the new stream alone.
    ContextScope scope(members.front()->getContext());
    auto& old = static_cast<CudaQueue&>(*Protected::defaultQueueOf(*members.front()));
    check(cuStreamSynchronize(old.getStream()), "change streams");
    for (CudaContext* member : members) {
        ComputeQueue& standard = Protected::defaultQueueOf(*member);
        if (member->getCurrentQueue() == standard)
            member->setCurrentQueue(queue);
        standard = queue;
    }
}

} // namespace TorchOpPlugin
